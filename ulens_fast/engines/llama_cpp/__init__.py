"""llama.cpp, through llama-cpp-python. Importing this folder does not need that to be installed.

`tap` gets a block's output from the graph, and `scored_llama` reads each token of `Llama.generate`.
`lens` finds where completions begin and end, and `server` carries that into the OpenAI server.
"""
