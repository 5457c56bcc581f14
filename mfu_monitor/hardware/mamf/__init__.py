"""Measures MAMF, the mean rate of a device's best matmul shape, by the method of Stas Bekman's ml-engineering."""
