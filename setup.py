import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "tune_sgd/__init__.py").read_text())[0]

TEST = ["pytest>=8", "pytest-timeout", "pytest-xdist", "hypothesis"]

setup(
    name="tune_sgd",
    version=VERSION,
    description="Ray Tune trials that are distributed PyTorch trainings",
    long_description=(HERE / "README.rst").read_text(encoding="utf-8"),
    long_description_content_type="text/x-rst",
    packages=find_packages(include=["tune_sgd", "tune_sgd.*"]),
    package_data={"tune_sgd": ["py.typed", "analysis/report.html"]},
    python_requires=">=3.11",
    install_requires=[
        # The package uses private names of Ray's, so each version must be tested.
        "ray[tune]>=2.61,<2.62",
        "torch>=2.6",
        "pandas>=2.2.2",
        "tensorboardX>=2.6.4",
        "cloudpickle>=3.0",
        "filelock>=3.30",
        "jinja2>=3.0",
        "matplotlib>=3.9",
        # The pyarrow that Ray brings needs it, and does not say so.
        "numpy>=2.0",
        "psutil>=5.9",
        "pyyaml>=6.0",
        "scipy>=1.13",
        "threadpoolctl>=3.1",
        "tqdm>=4.60",
    ],
    extras_require={
        "demo": ["scikit-learn>=1.4"],
        "lightning": ["lightning>=2.6,<3"],
        "huggingface": ["transformers>=5.27,<6", "accelerate>=1.16,<2"],
        "mosaic": ["composer>=0.32,<0.33"],
        "optuna": ["optuna>=4", "scikit-learn>=1.4"],
        "test": TEST,
        "dev": [
            *TEST,
            "accelerate",
            "bitsandbytes",
            "build",
            "datasets",
            "hydra-core",
            "import-linter",
            "ipykernel",
            "lightning",
            "mlflow-skinny",
            "mypy",
            "nbclient",
            "omegaconf",
            "onnxruntime",
            "optuna",
            "optuna-integration",
            "pandas-stubs",
            "peft",
            "pytorch-lightning",
            "ruff",
            "schedulefree",
            "scikit-learn",
            "sphinx",
            "tensorboard",
            "torchmetrics",
            "transformers",
            "types-psutil",
            "types-pyyaml",
            "types-tqdm",
            "wandb",
        ],
    },
    entry_points={"console_scripts": ["tune-sgd = tune_sgd.cli:main"]},
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
