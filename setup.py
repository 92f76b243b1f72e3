from setuptools import find_packages, setup

# BUILD_NOTES.md says why each is here; constraints.txt has the tested versions.
setup(
    name="tfsgen",
    version="0.6.0",
    description="Few-shot image generation and classification that export to devices",
    # TensorFlow, LiteRT and ONNX Runtime have no build for 3.15.
    python_requires=">=3.14,<3.15",
    packages=[*find_packages(include=["tfsgen*"]), "tfsgen.deploy"],
    package_dir={"tfsgen.deploy": "export"},
    package_data={
        "tfsgen": ["py.typed", "bundled/*/*", "bundled/earlier/*/*/*"],
        "tfsgen.data": ["class_lists/*.txt"],
        "tfsgen.evaluation": ["templates/*"],
        "tfsgen.deploy": [f"{name}/*.*" for name in ("mobile", "python", "serving", "web")],
    },
    entry_points={"console_scripts": ["tfsgen = tfsgen.cli.main:main"]},
    install_requires=[
        "absl-py>=2.5",
        "ai-edge-litert>=2.5",
        "chardet>=7.9",
        "filelock>=4.7",
        "flatbuffers>=25.12",
        "huggingface_hub>=2.9",
        "importlib_resources>=7.1",
        "jinja2>=3.1",
        "keras>=3.16",
        "matplotlib>=3.11",
        "numpy>=2.5,<2.6",  # TensorFlow 2.22 does not import with 2.6, and does not exclude it.
        "onnx>=1.24",
        "onnxruntime>=1.32",
        "pillow>=13.1",
        "pillow-heif>=1.10",
        "platformdirs>=4.16",
        "pyarrow>=27",
        "safetensors>=0.8",
        "scipy>=1.18",
        "tensorboard>=2.22",
        "tensorflow>=2.22.1,<2.23",
        "tensorflow-datasets>=4.9.10",
        "tensorflow-serving-api>=2.22",
        "tf2onnx>=1.17",
        "tqdm>=4.70",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]; sys_platform == 'linux' and platform_machine == 'x86_64'"],
        "test": [
            *("hypothesis", "import-linter", "ipykernel", "mediapipe", "mypy", "nbclient"),
            *("playwright", "pytest", "pytest-xdist", "ruff"),
        ],
    },
)
