from lowbit.serving.datatypes import DATATYPES, DTYPES

__all__ = ["DATATYPES", "DTYPES"]
