# cmake -DLIBRARY=<file> -P StripRunpath.cmake
# conda-forge's icpx leaves its own folder in what it links, which would load the compiler's copy of the runtime.
file(RPATH_REMOVE FILE ${LIBRARY})
