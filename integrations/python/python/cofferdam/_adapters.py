"""What the adapters for frameworks share."""

from ._process import Output


def failure_to_start(error: OSError) -> Output:
    """Frameworks expect a missing or a refused program to be a result, with the status that a shell gives."""
    status = 127 if isinstance(error, FileNotFoundError) else 126
    return Output(status, None, 0.0, [], b"", f"{error}\n".encode(), False)


def remarks(output: Output) -> str:
    """What a model should read after a command's own output, since no exit code says it."""
    lines = list(output.denials)
    if output.limit:
        lines.append(f"the sandbox's {output.limit} limit was reached")
    return "".join(f"[{line}]\n" for line in lines)
