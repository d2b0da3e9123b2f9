"""The SGLang plugin. `worker` reads each step, and `front_end` scores an answer once it has ended.

The model returns the blocks' states through the output that feeds EAGLE-3, which CUDA graphs carry.
`hooks` turns that on, with no drafter, and lists every part of SGLang that the plugin hangs on.
"""
