"""The requests of `bench drafts`: real work, in which drafts can be right."""

import json
from typing import Any, NamedTuple


class Ask(NamedTuple):
    message: str
    max_tokens: int = 160
    begins: str = ""
    """How the reply is made to begin, or a small model would often leave the file as it was."""
    schema: dict[str, Any] | None = None


_INVENTORY = '''\
import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    quantity: int = 0


def read_items(path):
    """Read a CSV file with the columns name, price and quantity."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return [Item(row["name"], float(row["price"]), int(row["quantity"])) for row in rows]


def total_value(stock):
    return sum(item.price * item.quantity for item in stock)


def running_low(stock, threshold=5):
    """The items that should be ordered again, the scarcest first."""
    low = [item for item in stock if item.quantity < threshold]
    return sorted(low, key=lambda item: item.quantity)


def report(path):
    stock = read_items(path)
    print(f"{len(stock)} items, worth {total_value(stock):.2f}")
    for item in running_low(stock):
        print(f"order more {item.name}: only {item.quantity} left")
'''
_RETRY = """\
const MAX_ATTEMPTS = 5;

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

// Server errors often pass, so they are tried again after a growing pause.
async function fetchJson(url, options = {}) {
  let lastError = null;
  for (let attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
    try {
      const response = await fetch(url, options);
      if (response.ok) {
        return await response.json();
      }
      lastError = new Error(`${url} answered ${response.status}`);
      if (response.status < 500) {
        break;
      }
    } catch (error) {
      lastError = error;
    }
    await sleep(100 * 2 ** attempt);
  }
  throw lastError;
}

export async function listProjects(base) {
  const page = await fetchJson(`${base}/projects?limit=100`);
  return page.items.map((project) => project.name);
}
"""
_SHIPMENT = (
    "Order A-20931 left the Rotterdam warehouse on 14 March 2026, bound for Lisbon by sea freight. "
    "It holds 240 stainless steel water bottles, weighs 96.5 kg, and is insured. The buyer paid "
    "3120 euros by bank transfer, and asks that it be delivered to the loading dock before noon."
)
_SHIPMENT_FIELDS = {
    **dict.fromkeys(["order_id", "origin", "destination", "ship_date", "product"], "string"),
    "quantity": "integer",
    "weight_kg": "number",
    "is_insured": "boolean",
    **dict.fromkeys(["payment_method", "delivery_instructions"], "string"),
}
_FLAT = (
    "For rent from 1 September: a bright top-floor apartment in the old harbour district of "
    "Bergen. It has 2 bedrooms and 68 square metres, with electric underfloor heating and a view "
    "over the fish market. The rent is 14500 kroner a month, for at least twelve months. No pets."
)
_FLAT_FIELDS = {
    **dict.fromkeys(["property_type", "city", "district", "available_from"], "string"),
    **dict.fromkeys(["bedrooms", "area_square_metres", "monthly_rent"], "integer"),
    "heating": "string",
    "minimum_stay": "string",
    "pets_allowed": "boolean",
}


def _rename(language: str, file: str, old: str, new: str) -> Ask:
    opening = f"```{language}\n"
    task = f"Rename `{old}` to `{new}` in this file, and give the whole file back."
    return Ask(f"{task}\n\n{opening}{file}```", 240, opening + file[: file.index(old)] + new)


def _extract(text: str, fields: dict[str, str]) -> Ask:
    properties = {name: {"type": kind} for name, kind in fields.items()}
    schema = {"type": "object", "properties": properties, "required": [*fields]}
    schema["additionalProperties"] = False
    task = f"Fill in this JSON schema from the text.\n\nSchema: {json.dumps(schema)}"
    return Ask(f"{task}\n\nText: {text}", 240, schema=schema)


TASKS = {
    "edit": [
        _rename("python", _INVENTORY, "Item", "Product"),
        _rename("javascript", _RETRY, "MAX_ATTEMPTS", "MAX_TRIES"),
    ],
    "json": [_extract(_SHIPMENT, _SHIPMENT_FIELDS), _extract(_FLAT, _FLAT_FIELDS)],
    "prose": [
        Ask("Why do the seasons change?"),
        Ask("Tell a short story about a lighthouse keeper."),
    ],
    "code": [
        Ask("Write a Python function that merges two sorted lists into one sorted list."),
        Ask("Write a Python class for an LRU cache, with get and put methods."),
    ],
}
