# The hooks use the tools of the active environment, so that their versions are those of CI:
#   pip install --group lint pre-commit && pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: unsupported
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: unsupported
        types_or: [python, pyi]
      - id: cython-lint
        name: cython-lint
        entry: cython-lint
        language: unsupported
        files: \.(pyx|pxd|pxi)$
      - id: mypy
        name: mypy
        entry: mypy
        language: unsupported
        files: ^src/.*\.pyi?$
        pass_filenames: false
