# The hooks use the tools of the active environment, so they agree with .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(vmap_conformance|batch_rules)/.*\.py$
        pass_filenames: false
      - id: lint-imports
        name: imports point one way
        entry: lint-imports
        language: system
        files: ^(vmap_conformance|batch_rules)/.*\.py$
        pass_filenames: false
