from blocksparse._cli import main

main()
