# From a clone: conda env create -f environment.yml && conda activate nbtools && nbtools lab
name: nbtools
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
