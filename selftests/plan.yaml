# SPDX-License-Identifier: GPL-2.0
# The boots of `make test`: the variables of `make run`, and the command. `seconds` is a rough duration.

- name: rxe
  variables: {GUESTS: 2, LINK: rxe, BUILD: test, RELAY: 1, APPEND: memmap=64M!512M, TIMEOUT: 1800}
  command: selftests/run.py
