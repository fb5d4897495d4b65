"""The GPU path: tensors stay on their device, and travel by an all-to-all of torch.distributed.

A dispatch packs each token into one record per rank that wants it, exchanges the records, places them and spreads
them over the output. A combine sums each record's rows, sends the sums back, and adds those up.

A call has exact sizes, which the hosts tell each other, or a fixed shape: `cap` records for every rank, used or not,
and one more for a header. A fixed shape needs nothing from the host, so a CUDA graph can hold it.
"""
