"""Generate the gRPC stubs in ekiden/rpc/ from proto/ekiden/rpc/."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("ekiden", "rpc")


def stubs_under(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / PACKAGE).glob("*_pb2*.py*")}


def generate() -> dict[str, bytes]:
    plugins = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as out:
        command = [
            *(sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={ROOT / 'proto'}"),
            *(f"--plugin={plugins / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")),
            *(f"--python_out={out}", f"--grpc_python_out={out}"),
            *(f"--mypy_out=quiet:{out}", f"--mypy_grpc_out=quiet:{out}"),
            *sorted(map(str, (ROOT / "proto" / PACKAGE).glob("*.proto"))),
        ]
        if status := subprocess.run(command).returncode:
            sys.exit(status)
        return stubs_under(Path(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a stub is stale")
    check = parser.parse_args().check
    wanted, present = generate(), stubs_under(ROOT)
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"These stubs do not match proto/: {', '.join(stale)}. Run `make stubs`.")
    for name in stale:
        if name in wanted:
            (ROOT / PACKAGE / name).write_bytes(wanted[name])
        else:
            (ROOT / PACKAGE / name).unlink()


if __name__ == "__main__":
    main()
