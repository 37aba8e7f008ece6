import subprocess
import sys


def test_using_mosaic_without_composer_says_how_to_install_it():
    code = "import sys; sys.modules['composer'] = None; import tune_sgd; import tune_sgd.mosaic"
    ran = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, check=False)
    assert "ImportError: tune_sgd.mosaic needs" in ran.stderr
    assert "pip install '.[mosaic]'" in ran.stderr
