#!/bin/sh
# Bazel starts tests in the runfiles root; `-m` puts that directory on sys.path.
python=$1
shift
export PYTHONPYCACHEPREFIX="$TEST_TMPDIR/bytecode"  # The sources are read-only here.
exec "$python" -m pytest -q -p no:cacheprovider --junitxml="$XML_OUTPUT_FILE" "$@"
