"""Lets several NCCL ranks share one GPU, so that one card is enough to test and to compare the engines."""


def sharing_a_card(rank):
    """The environment in which NCCL takes each rank for a machine of its own, and joins them over loopback.

    It refuses two ranks on one device of one machine. Their traffic then passes through the host's memory.
    """
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
