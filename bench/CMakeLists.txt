# The program that finds the machine's limit for multiply-adds, for each instruction set.
foreach(name IN LISTS INSTRUCTION_SETS)
  add_executable(fma_peak_${name} harness/fma_peak.cc)
  target_compile_options(fma_peak_${name} PRIVATE ${FLAGS_${name}})
endforeach()
