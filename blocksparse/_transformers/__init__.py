"""What stands between the models of Hugging Face Transformers and the fused op."""
