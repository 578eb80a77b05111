# llama-cpp-python forces this option on in the cache. A plain variable hides that one.
set(LLAMA_BUILD_COMMON OFF)
