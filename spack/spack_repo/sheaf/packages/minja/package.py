from spack_repo.builtin.build_systems.generic import Package

from spack.package import *


class Minja(Package):
    """A header-only Jinja engine for the chat templates of language models."""

    homepage = "https://github.com/google/minja"
    git = "https://github.com/google/minja.git"

    license("MIT")

    # The project makes no releases.
    version("2025-09-22", commit="021c2293c187789ef13d56c6cfd89c9b134fd80f")

    depends_on("nlohmann-json@3.11:")

    sanity_check_is_file = ("include/minja/minja.hpp",)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        install_tree("include", prefix.include)
