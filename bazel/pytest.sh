#!/bin/sh
# Bazel starts tests in the runfiles root; `-m` puts that directory on sys.path.
python=$1
shift
exec "$python" -B -m pytest -q -p no:cacheprovider --junitxml="$XML_OUTPUT_FILE" "$@"
