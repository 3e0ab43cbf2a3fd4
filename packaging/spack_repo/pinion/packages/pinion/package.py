"""The recipe for Spack 1.0 and later. It builds the last commit of the checkout that holds it."""

from pathlib import Path
from typing import Any, List

from spack.package import conflicts, depends_on, license, requires, version  # type: ignore[import]
from spack_repo.builtin.build_systems.autotools import AutotoolsPackage  # type: ignore[import]


class Pinion(AutotoolsPackage):  # type: ignore[misc]
    """A libfabric provider that carries messages, RMA and atomics over InfiniBand, RoCE and shared memory."""

    git = Path(__file__).resolve().parents[5].as_uri()

    license("BSD-2-Clause")

    version("main", branch="main")

    requires("platform=linux")
    conflicts("%gcc@:10", msg="Pinion needs C++20")
    conflicts("%llvm@:12", msg="Pinion needs C++20")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("autoconf@2.69:", type="build")
    depends_on("automake", type="build")
    depends_on("libtool", type="build")
    depends_on("m4", type="build")
    depends_on("pkgconfig", type="build")

    # Only their headers are used.
    depends_on("boost@1.66:", type="build")
    depends_on("cli11@2.1:", type="build")
    depends_on("fmt@8:", type="build")
    depends_on("nlohmann-json@3.9:", type="build")

    depends_on("libfabric@1.17:")
    depends_on("rdma-core@35:")

    depends_on("cmocka", type="test")
    depends_on("googletest+gmock", type="test")
    depends_on("liburing", type="test")

    def configure_args(self) -> List[str]:
        # Spack's compiler wrappers add the headers of linked libraries only.
        prefixes = [self.spec[name].prefix for name in ("boost", "cli11", "fmt", "nlohmann-json")]
        # GCC's own headers stop working if /usr/include is named again.
        flags = [f"-isystem {prefix.include}" for prefix in prefixes if prefix != "/usr"]
        return ["CPPFLAGS=" + " ".join(flags)]

    def setup_run_environment(self, env: Any) -> None:
        env.prepend_path("FI_PROVIDER_PATH", self.prefix.lib.libfabric)
