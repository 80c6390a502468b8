find_package(OpenMP REQUIRED COMPONENTS CXX GLOBAL)
target_link_libraries(foveate_host PUBLIC OpenMP::OpenMP_CXX)
target_sources(foveate_host PRIVATE
  append.cpp backend.cpp backward.cpp classify_blocks.cpp dynamic_mask.cpp forward.cpp
  graph_lanes.cpp graph_tiles.cpp instruction_sets.cpp join_queries.cpp limits.cpp merge.cpp pass.cpp
  sparse_attention.cpp sparse_gradients.cpp sparse_plan.cpp sparse_scratch.cpp summarize_mask.cpp
  tangent.cpp team.cpp top_keys.cpp)

# Compiles the kernels for one instruction set. They are optimised in every build type, which also
# inlines the shared rules: a copy left out of line could be the one that the linker keeps for all
# callers. Multiplies and adds fuse only where the source says so, so both passes round alike.
function(foveate_cpu_target name)
  target_sources(foveate_host PRIVATE targets/${name}.cpp)
  set(options -O2 -ffp-contract=off ${ARGN})
  # Instrumented kernels take minutes to compile once unrolled. For those of AVX-512, the tests
  # instrument an emulation instead.
  if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
    list(APPEND options -O1 -DFOVEATE_INLINE=inline -DFOVEATE_UNROLL=)
    if(-mavx512f IN_LIST ARGN)
      list(APPEND options -fno-sanitize=all)
    endif()
  endif()
  set_source_files_properties(targets/${name}.cpp TARGET_DIRECTORY foveate_host
    PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

foveate_cpu_target(generic)
# Both sparse passes call the same compiled products, so these may fuse as they like.
foveate_cpu_target(sparse_generic -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  foveate_cpu_target(avx2 ${avx2})
  foveate_cpu_target(avx512 ${avx512})
  foveate_cpu_target(avx512_bf16 ${avx512} -mavx512bf16)
  foveate_cpu_target(amx ${avx512} -mavx512bf16)
  foveate_cpu_target(sparse_avx2 ${avx2} -ffp-contract=fast)
  foveate_cpu_target(sparse_avx512 ${avx512} -ffp-contract=fast)
endif()
