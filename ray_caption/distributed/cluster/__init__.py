"""Starting or joining Ray, and fitting work to the nodes that it has."""
