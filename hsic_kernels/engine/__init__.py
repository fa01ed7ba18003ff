"""The path of a call: from a Spec to a cached Plan, through one autograd node, to a back end."""
