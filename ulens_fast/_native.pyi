_Rows = tuple[int, int, int, int]

cpu_threaded: bool
has_cuda: bool

class LlamaTap:
    def __init__(self, name_of: int, bytes_of: int, copy_out: int, /) -> None: ...
    def watch(self, names: list[str], /) -> None: ...
    def callback(self) -> tuple[int, int]: ...
    def copy(self, place: int, /) -> tuple[int, int]: ...

def cpu_instruction_sets() -> list[str]: ...
def cpu_readout(
    batch: int,
    logits: _Rows,
    hidden: _Rows,
    basis: int,
    directions: int,
    out: int,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def cuda_partials_per_row(dtype: int, vocabulary: int, width: int, directions: int, /) -> int: ...
def cuda_readout(
    batch: int,
    logits: _Rows,
    hidden: _Rows,
    basis: int,
    directions: int,
    out: int,
    tickets: int,
    partials: int,
    device: int,
    multiprocessors: int,
    stream: int,
    /,
) -> None: ...
