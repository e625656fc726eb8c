"""`python -m jaxsparse.sparse.cpu` builds the kernels in place, for the installed jaxlib."""

import sys

from jaxsparse.sparse.cpu import build

try:
    print(f"Built {build.build_library(build.SOURCES)}")
except (build.BuildError, OSError) as error:
    sys.exit(str(error))
