# These use the versions in .venv, which `make lint` sets up, so that a commit and CI agree.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        types_or: [python, jupyter, toml]
        pass_filenames: false
