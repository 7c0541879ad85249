"""A cluster without nodes: the real control plane, and stand-ins for the kubelet and for KServe."""
