"""Keep text from becoming a formula when a spreadsheet opens a CSV file."""


def as_text(cell: object) -> object:
    if isinstance(cell, str):
        is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        return "'" * is_formula + cell.replace("\0", "\ufffd")
    return cell
