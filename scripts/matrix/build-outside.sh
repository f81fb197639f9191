#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the root of programs-packages.txt: build-outside.sh GROUP ADDRESS
# Builds what that group of selftests/outside runs, into build/outside. ADDRESS is host b's.
set -euo pipefail
helpers=$PWD/selftests/outside/helpers
mkdir -p build/outside
cd build/outside

case $1 in
services)
	CGO_ENABLED=0 GOCACHE=$PWD/go-cache go build -buildvcs=false -o go_echo "$helpers/go_echo.go"
	;;
mptcp_connect)
	gcc -O2 -I"$KSRC/tools/include" -o mptcp_connect "$KSRC/tools/testing/selftests/net/mptcp/mptcp_connect.c"
	gcc -O2 -Wall -Wextra -Werror -shared -fPIC -o await_move.so "$helpers/await_move.c"
	;;
cpython)
	rm -rf test
	mkdir test
	cp -rL /usr/lib/python3.13/test/{__init__.py,support,certdata,ssl_servers.py,test_{socket,ssl,epoll}.py,test_asyncio} test
	# Loopback never moves, and the tests have no setting for their host.
	find test -name '*.py' -exec sed -i "s/127\.0\.0\.1/$2/g" {} +
	python3 -m compileall -q -f test
	cp "$helpers/unittests.py" .
	;;
*) exit 2 ;;
esac
