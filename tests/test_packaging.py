import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_holds_every_module_under_one_name(tmp_path):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    package = ROOT / "src" / "splitserve"
    modules = [*package.glob("*.py"), *(f for d in package.iterdir() for f in d.rglob("*.py"))]
    assert {str(file.relative_to(package.parent)) for file in modules} <= packed
    assert "splitserve/router/core.py" in packed
    assert all(name.startswith("splitserve/") for name in packed)
