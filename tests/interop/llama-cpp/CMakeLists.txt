# The parts of llama.cpp that the tests and the benchmarks run, built as cheaply as is fair to it.
cmake_minimum_required(VERSION 3.28)
project(oracle C CXX)

foreach(option LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_EXAMPLES BUILD_SHARED_LIBS)
    option(${option} "" ON)
endforeach()
foreach(option LLAMA_BUILD_IS_DEV LLAMA_ALL_WARNINGS LLAMA_OPENSSL LLAMA_SUBPROCESS GGML_CCACHE)
    option(${option} "" OFF)
endforeach()

# Most of the code only parses options and builds graphs, and compiles several times as fast unoptimised.
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_C_FLAGS_RELEASE "-O0 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
add_subdirectory(${SOURCE} llama.cpp EXCLUDE_FROM_ALL)

# What touches every weight has a release's optimisation, so that timings are a release's.
foreach(target ggml-base ggml-cpu)
    target_compile_options(${target} PRIVATE -O3)
endforeach()
set_source_files_properties(${SOURCE}/src/llama-quant.cpp TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O3)

# These loop over vocabularies, activations and logits, and would slow the tests by more than they save here.
set_source_files_properties(${SOURCE}/src/llama-vocab.cpp ${SOURCE}/src/unicode.cpp
    TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O1)
foreach(target llama-imatrix llama-perplexity-impl vendor-hash)
    target_compile_options(${target} PRIVATE -O1)
endforeach()

# Files are compiled in batches, since each would instantiate the same templates again. Those that are
# left out have names that clash with another's.
set_target_properties(llama llama-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 64)
file(GLOB core ${SOURCE}/src/llama*.cpp)
list(FILTER core EXCLUDE REGEX "-(quant|vocab|kv-cache-dsv4).cpp$")
set_source_files_properties(${core} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF)
set_source_files_properties(
    ${SOURCE}/src/models/glm5-next.cpp ${SOURCE}/src/models/modern-bert.cpp
    ${SOURCE}/common/chat-tts-norm.cpp ${SOURCE}/common/json.cpp ${SOURCE}/common/json-schema.cpp
    ${SOURCE}/common/jinja/value.cpp
    TARGET_DIRECTORY llama llama-common PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_custom_target(oracle ALL)
add_dependencies(oracle llama mtmd llama-completion llama-embedding llama-gguf-hash llama-gguf-split
    llama-imatrix llama-perplexity llama-quantize llama-tokenize)
