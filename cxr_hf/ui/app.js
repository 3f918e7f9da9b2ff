// The behavior of the components in components.py, viewer.py and inputs.py. Listeners are delegated to the document,
// since gr.HTML replaces elements.
(() => {
  const root = document.documentElement;
  const listen = (type, selector, listener) =>
    document.addEventListener(type, (event) => {
      const element = event.target.closest?.(selector);
      if (element) listener(element, event);
    });

  // Viewer

  function syncOpacitySliders() {
    for (const slider of document.querySelectorAll(".cxr-opacity")) {
      slider.value = getComputedStyle(root).getPropertyValue("--cxr-opacity");
    }
  }

  function selectMap(viewer, index) {
    const select = viewer.querySelector("select");
    if (!select) return;
    select.selectedIndex = index;
    viewer.querySelector(".cxr-overlay").src = select.value;
    const finding = select.selectedOptions[0].dataset.finding;
    for (const button of viewer.parentElement.querySelectorAll("button[data-finding]")) {
      button.ariaPressed = button.dataset.finding === finding;
    }
  }

  customElements.define(
    "cxr-viewer",
    class extends HTMLElement {
      static observedAttributes = ["data-key"];

      attributeChangedCallback() {
        queueMicrotask(() => {  // gr.HTML patches the children after the attributes
          if (!this.isConnected) return;
          selectMap(this, 0);
          syncOpacitySliders();
        });
      }
    },
  );
  listen("change", "cxr-viewer select", (select) => selectMap(select.closest("cxr-viewer"), select.selectedIndex));
  listen("click", ".cxr-result button[data-finding]", (button) => {
    const viewer = button.closest(".cxr-result").querySelector("cxr-viewer");
    const option = viewer?.querySelector(`option[data-finding="${CSS.escape(button.dataset.finding)}"]`);
    if (!option) return;
    selectMap(viewer, option.selected ? 0 : option.index);
    viewer.scrollIntoView({ block: "nearest", behavior: "smooth" });
  });
  listen("input", ".cxr-opacity", (slider) => {
    root.style.setProperty("--cxr-opacity", slider.value);
    syncOpacitySliders();
  });

  // Terms

  function positionTooltip(term) {
    const tooltip = term.querySelector("[role=tooltip]");
    const margin = 8;
    const box = term.getBoundingClientRect();
    const fitsBelow = box.bottom + tooltip.offsetHeight + margin < innerHeight;
    tooltip.style.left = `${Math.max(margin, Math.min(box.left, root.clientWidth - tooltip.offsetWidth - margin))}px`;
    tooltip.style.top = `${fitsBelow ? box.bottom + 6 : box.top - tooltip.offsetHeight - 6}px`;
  }

  listen("pointerover", ".cxr-term", positionTooltip);
  listen("focusin", ".cxr-term", positionTooltip);
  addEventListener("scroll", () => document.querySelectorAll(".cxr-term:is(:hover, :focus)").forEach(positionTooltip));

  // Tables

  listen("click", ".cxr-table > table > thead button", (button) => {
    const header = button.parentElement;
    const body = header.closest("table").tBodies[0];
    const getValue = (row) => {
      const { dataset, textContent } = row.cells[header.cellIndex];
      return dataset.value === undefined ? textContent : dataset.value === "" ? null : Number(dataset.value);
    };
    const entries = [...body.rows].map((row) => ({ row, value: getValue(row) }));
    const isNumeric = entries.some(({ value }) => typeof value === "number");
    const isDescending = header.ariaSort ? header.ariaSort === "ascending" : isNumeric;
    const isMissing = (value) => value === null || (isNumeric && typeof value !== "number");
    const compare = isNumeric ? (a, b) => a - b : new Intl.Collator(undefined, { numeric: true }).compare;
    const present = entries.filter(({ value }) => !isMissing(value));
    present.sort((a, b) => compare(a.value, b.value) * (isDescending ? -1 : 1));
    for (const { row } of [...present, ...entries.filter(({ value }) => isMissing(value))]) body.append(row);
    for (const cell of header.parentElement.cells) cell.ariaSort = null;
    header.ariaSort = isDescending ? "descending" : "ascending";
  });

  // Image input. A single file goes to the `cxr-file` listener in inputs.py, and anything else to batch.js.

  const findVisibleInput = () =>
    [...document.querySelectorAll(".cxr-image-input .cxr-dropzone")].find((dropzone) => dropzone.offsetParent);

  function submitFiles(input, files, dataTransfer) {
    const hasDirectory = [...(dataTransfer?.items ?? [])].some((item) => item.webkitGetAsEntry()?.isDirectory);
    if (hasDirectory || files.length > 1 || /\.zip$/i.test(files[0]?.name)) {
      const model = document.querySelector("#model-picker input:checked")?.value;
      dispatchEvent(new CustomEvent("cxr-batch", { detail: { files: dataTransfer ?? files, model } }));
    } else if (files.length) {
      input.dispatchEvent(new CustomEvent("cxr-file", { detail: files[0], bubbles: true }));
    }
  }

  listen("change", ".cxr-image-input input", (fileInput) => {
    submitFiles(fileInput, [...fileInput.files]);
    fileInput.value = "";  // so that the same file can be chosen again
  });
  document.addEventListener("paste", (event) => {
    const input = findVisibleInput();
    if (input && event.clipboardData.files.length) submitFiles(input, [...event.clipboardData.files]);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      const input = findVisibleInput();
      if (!input || !event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();  // the whole page accepts the drop; the browser would navigate to the file
      input.classList.toggle("cxr-dragging", type === "dragover");
      if (type === "drop") submitFiles(input, [...event.dataTransfer.files], event.dataTransfer);
    });
  }
  // Dragging the X-ray would drop it on the page as a new file.
  listen("dragstart", "cxr-viewer img, .cxr-examples img, .cxr-maps img", (_, event) => event.preventDefault());
})();
