"""llama.cpp, through llama-cpp-python, which is imported only when it is used.

`tap` gets a block's output from the graph, and `model` reads each token of `Llama.generate`.
`lens` finds where completions begin and end, and `server` carries that into the OpenAI server.
"""
