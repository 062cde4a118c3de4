"""Simulated drag and drop of files onto a page."""

import base64


def drop_files(page, selector, paths):
    files = [[path.name, base64.b64encode(path.read_bytes()).decode()] for path in paths]
    script = """(files) => {
      const transfer = new DataTransfer();
      const decode = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
      for (const [name, text] of files) transfer.items.add(new File([decode(text)], name, { lastModified: 0 }));
      return transfer;
    }"""
    page.dispatch_event(selector, "drop", {"dataTransfer": page.evaluate_handle(script, files)})
