"""Maps the plug-in directories into the package, and adds the start-up files that load the discovery hook."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

PLUG_IN_DIRECTORIES = ("architectures", "dataset_conversion", "planners", "trainers")
PACKAGE_DIRECTORIES = {"nnunet_meta": "nnunet_meta"} | {f"nnunet_meta.{name}": name for name in PLUG_IN_DIRECTORIES}
START_UP_FILES = {
    "nnunet_meta_hook.pth": "import _nnunet_meta_hook; _nnunet_meta_hook.install()\n",
    # PEP 829 replaces import lines in .pth files with this.
    "nnunet_meta_hook.start": "_nnunet_meta_hook:install\n",
}


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel packs install_lib and leaves build_lib out.
        directory = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for name, text in START_UP_FILES.items():
            Path(directory, name).write_text(text)


subpackages = [f"{root}.{name}" for root, path in PACKAGE_DIRECTORIES.items() for name in find_packages(path)]
setup(
    packages=[*PACKAGE_DIRECTORIES, *subpackages],
    package_dir=PACKAGE_DIRECTORIES,
    cmdclass={"build_py": BuildWithHook},
)
