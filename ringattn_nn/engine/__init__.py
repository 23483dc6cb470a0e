"""From a call to the kernels: the spec, its execution, the exchanges, and the autograd and operator forms."""
