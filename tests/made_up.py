"""Made-up results, for the tests of rules."""

from worldreps.findings import Findings


class MadeUp(Findings):
    """Some tables by name, or one table that stands for any."""

    def __init__(self, tables):
        self.tables = tables

    def __contains__(self, table):
        return not isinstance(self.tables, dict) or table.name in self.tables

    def __getitem__(self, table):
        return self.tables[table.name] if isinstance(self.tables, dict) else self.tables
