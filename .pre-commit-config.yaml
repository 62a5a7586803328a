repos:
  - repo: local
    hooks:
      - id: check
        name: ruff, mypy and import-linter
        entry: ./dev check
        language: system
        pass_filenames: false
