# llama-cpp-python builds llama.cpp's "common" library too, which takes minutes and is never loaded.
set(LLAMA_BUILD_COMMON OFF)
