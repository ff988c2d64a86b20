"""Whether a model fits, and how large its KV cache may be.

- `footprint` gives the size of a decoder's weights, before they are downloaded.
- `estimates` adds the smallest KV cache, for a model that will load later.
- `budget` keeps what the engines of this process have been promised.
- `sizing` takes both from the free memory, and gives the cache a share of the rest.
"""
