"""The KV cache's pages, as plain integers."""


class PageAllocator:
    def __init__(self, count: int) -> None:
        self.count = count
        self._returned: list[int] = []  # reused first, so that memory never touched stays so
        self._untouched = 0  # the first page never handed out

    @property
    def free(self) -> int:
        return len(self._returned) + self.count - self._untouched

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        pages = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        first, self._untouched = self._untouched, self._untouched + count - len(pages)
        return [*pages, *range(first, self._untouched)]

    def give_back(self, pages: list[int]) -> None:
        self._returned += reversed(pages)
