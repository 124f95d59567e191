"""Size limits that input is validated against, as listed in docs/limits.md."""

from bpgpu.errors import require

MAX_COLUMNS = 100_000
MAX_CATEGORIES = 50_000
MAX_CLASSES = 10_000
MAX_LAYERS = 256
MAX_UNITS = 1_000_000
MAX_CONNECTIONS = 200_000_000
MAX_MEMBERS = 65_535
MAX_TARGET = 1e300
MAX_MODEL_BYTES = 8 << 30
MAX_DECOMPRESSED_BYTES = 256 << 20
MAX_COMPRESSION_RATIO = 100
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_LENGTH = 1_048_575, 16_384, 32_767
MAX_SPARSE_SHEET_CELLS = 5_000_000


def require_limit(name: str, count: int, limit: int) -> None:
    """Require `count` <= `limit`. `name` is the plural noun for the error message."""
    require(count <= limit, f"Too many {name}: {count:,} exceeds the limit of {limit:,}.")


def require_decompressed_size(origin: str, compressed_bytes: int, decompressed_bytes: int) -> None:
    """Reject a decompression bomb: a file that exceeds both the size and the ratio limit."""
    require(
        decompressed_bytes <= max(MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes),
        f"{origin} decompresses to over {MAX_DECOMPRESSED_BYTES >> 20} MiB and over "
        f"{MAX_COMPRESSION_RATIO} times its size of {compressed_bytes:,} bytes, which exceeds the "
        "limit. Decompress it or save it as CSV.",
    )
