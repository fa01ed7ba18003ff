# The tools are those of the "dev" extra, so these hooks and .ci/run use the same versions.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python] }
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(c|cpp|cu|h)$
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(hsic_kernels|condi)/.*\.py$
        pass_filenames: false
