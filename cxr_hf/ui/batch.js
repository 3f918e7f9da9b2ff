// The Batch tab's client. It calls batch_api.py, and no Gradio event: Gradio reloads the page if the connection drops
// during one. Every request is idempotent, and is retried until the server responds.
(() => {
  const POLL_INTERVAL_MS = 700;
  const RETRY_DELAY_MS = 1000;
  const REQUEST_TIMEOUT_MS = 30_000;
  const SEARCH_DELAY_MS = 200;
  const UPLOAD_CONCURRENCY = 4;
  const GATEWAY_STATUSES = [502, 503, 504];
  const DEFAULT_QUERY = { sort: "", descending: false, tag: "", search: "", page: 0 };

  const createId = () =>
    Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
  const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  const isOverlayLayout = () => matchMedia("(max-width: 960px)").matches; // as in batch.css

  // A browser may deny storage to an embedded page, whose results then last until it is reloaded.
  function getStorage(name) {
    try {
      return window[name];
    } catch {
      return {};
    }
  }
  const token = (getStorage("localStorage").cxrBatchToken ??= createId());
  const session = getStorage("sessionStorage");

  let root; // the <cxr-batch> element, which Gradio mounts when the tab is first opened
  let view = {}; // the last response of /view
  let query = { ...DEFAULT_QUERY };
  let selectedRow = null; // its index in the batch, as a string
  let evaluationId = "";
  let refreshCount = 0;
  let pollTimer, searchTimer;
  let pointerRelease = Promise.resolve();
  const mount = Promise.withResolvers();
  const uploads = new Map(); // batch id: { totalBytes, sentBytes: one count per file }
  const renderedHtml = new Map();
  const getElement = (name) => root.querySelector(`#batch-${name}`);

  function sendRequest(method, path, body, onProgress) {
    const { promise, resolve } = Promise.withResolvers();
    const xhr = new XMLHttpRequest(); // fetch reports no upload progress
    const isFile = body instanceof Blob;
    xhr.open(method, `${window.gradio_config.root}/batch_api${path}`);
    xhr.setRequestHeader("X-Batch-Token", token);
    xhr.setRequestHeader("Content-Type", isFile ? "application/octet-stream" : "application/json");
    xhr.responseType = "json";
    xhr.timeout = isFile ? 0 : REQUEST_TIMEOUT_MS;
    xhr.upload.onprogress = (event) => onProgress?.(event.loaded);
    xhr.onloadend = () => resolve(xhr);
    xhr.send(isFile ? body : JSON.stringify(body));
    return promise;
  }

  async function request(method, path, body, onProgress) {
    while (true) {
      const { status, response } = await sendRequest(method, path, body, onProgress);
      const isOffline = status === 0 || GATEWAY_STATUSES.includes(status);
      if (isOffline && body instanceof Blob) await body.slice(0, 1).arrayBuffer(); // throws if the file is unreadable
      getElement("offline").hidden = !isOffline;
      if (status === 200) return response;
      if (!isOffline) {
        const message = typeof response?.detail === "string" ? response.detail : `The request failed (HTTP ${status}).`;
        throw Object.assign(new Error(message), { status });
      }
      await sleep(RETRY_DELAY_MS);
    }
  }

  function showAlert(message) {
    Object.assign(getElement("alert"), { textContent: message, hidden: !message });
  }

  const showError = (error) => showAlert(error.message);

  async function runAction(action) {
    showAlert("");
    try {
      await action();
    } catch (error) {
      showError(error);
      await refreshView();
    }
  }

  function setRegion(name, html) {
    if (renderedHtml.get(name) === html) return;
    renderedHtml.set(name, html);
    const element = getElement(name);
    const focused = element.contains(document.activeElement) && document.activeElement.dataset;
    element.innerHTML = html;
    if (focused?.action) {
      const selector = `[data-action="${focused.action}"][data-value="${CSS.escape(focused.value ?? "")}"]`;
      element.querySelector(selector)?.focus({ preventScroll: true });
    }
  }

  async function refreshView() {
    clearTimeout(pollTimer);
    const count = ++refreshCount;
    const response = await request("POST", "/view", { ...query, batch_id: session.cxrBatchId ?? "" });
    await pointerRelease; // replacing a pressed button would cancel its click
    if (count !== refreshCount) return;
    view = response;
    if (view.batch_id !== (session.cxrBatchId ?? "")) {
      if (session.cxrBatchId) showAlert(root.dataset.expiredMessage);
      return selectBatch(view.batch_id);
    }
    query.page = view.page;
    for (const [name, html] of Object.entries(view.regions)) setRegion(name, html);
    getElement("results").hidden = !view.row_count;
    getElement("sort").value = query.sort;
    markSelectedRow();
    showUploadProgress();
    if (view.is_active) pollTimer = setTimeout(() => refreshView().catch(showError), POLL_INTERVAL_MS);
    if (selectedRow === null && (view.total === 1 || !isOverlayLayout())) selectRow(listRows()[0]).catch(showError);
    if (view.evaluation_id !== evaluationId) await loadEvaluation(view);
  }

  async function loadEvaluation({ batch_id, evaluation_id }) {
    evaluationId = evaluation_id;
    setRegion("evaluation", "");
    const html = evaluation_id && (await request("GET", `/batches/${batch_id}/evaluation`));
    if (evaluationId === evaluation_id) setRegion("evaluation", html);
  }

  function selectBatch(batchId) {
    session.cxrBatchId = batchId;
    query = { ...DEFAULT_QUERY };
    getElement("search").value = "";
    closeDetail();
    return refreshView();
  }

  function updateQuery(changes) {
    Object.assign(query, { page: 0 }, changes);
    if (!isOverlayLayout()) selectedRow = null; // the viewer follows the first row
    return refreshView();
  }

  const listRows = () => [...getElement("table").querySelectorAll("tbody tr")];

  function markSelectedRow() {
    for (const row of listRows()) row.ariaCurrent = row.dataset.value === selectedRow ? "true" : null;
  }

  async function selectRow(row) {
    if (!row) return;
    const [batchId, index] = [view.batch_id, row.dataset.value];
    selectedRow = index;
    markSelectedRow();
    root.classList.add("cxr-batch-detail-open");
    getElement("detail").ariaBusy = "true";
    const html = await request("GET", `/batches/${batchId}/rows/${index}`);
    if (selectedRow !== index || view.batch_id !== batchId) return;
    setRegion("detail", html);
    getElement("detail").ariaBusy = null;
    const finding = [query.tag, query.sort].find((key) => key.startsWith("finding:"))?.slice("finding:".length);
    const option = finding && getElement("detail").querySelector(`option[data-finding="${CSS.escape(finding)}"]`);
    if (option) setTimeout(() => selectOption(option)); // after the viewer has selected its first heat map
  }

  function selectOption(option) {
    option.selected = true;
    option.closest("select").dispatchEvent(new Event("change", { bubbles: true }));
  }

  function closeDetail() {
    selectedRow = null;
    markSelectedRow();
    root.classList.remove("cxr-batch-detail-open");
    setRegion("detail", "");
  }

  async function moveSelection(offset) {
    let row = listRows()[listRows().findIndex((other) => other.dataset.value === selectedRow) + offset];
    const page = view.page + offset;
    if (!row && page >= 0 && page < view.page_count) {
      query.page = page;
      await refreshView();
      row = listRows().at(offset > 0 ? 0 : -1);
    }
    if (!isOverlayLayout()) row?.focus();
    await selectRow(row);
  }

  async function listEntryFiles(entry) {
    if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]];
    const reader = entry.createReader();
    const files = [];
    for (let children; (children = await new Promise(reader.readEntries.bind(reader))).length; ) {
      files.push(...(await Promise.all(children.map(listEntryFiles))).flat());
    }
    return files;
  }

  // Resolves to [name, File] pairs. A DataTransfer is readable only during its event, and so before the first await.
  async function listFiles(source) {
    const entries = [...(source.items ?? [])].map((item) => item.webkitGetAsEntry());
    const files = entries.some((entry) => entry?.isDirectory)
      ? (await Promise.all(entries.filter(Boolean).map(listEntryFiles))).flat()
      : Array.from(source.files ?? source, (file) => [file.webkitRelativePath || file.name, file]);
    const isDirectory = files.some(([name]) => name.includes("/"));
    return isDirectory ? files.sort(([first], [second]) => (first < second ? -1 : 1)) : files;
  }

  function showUploadProgress() {
    const upload = uploads.get(view.batch_id);
    const bar = getElement("summary").querySelector("progress");
    if (upload && bar) bar.value = upload.sentBytes.reduce((sum, count) => sum + count, 0) / (upload.totalBytes || 1);
  }

  async function startBatch(files, model) {
    const batchId = createId();
    const path = `/batches/${batchId}`;
    const indices = await request("PUT", path, { model, files: files.map(([name, { size }]) => ({ name, size })) });
    const totalBytes = indices.reduce((sum, index) => sum + files[index][1].size, 0);
    const sentBytes = files.map(() => 0);
    const pendingIndices = indices.values();
    async function uploadPendingFiles() {
      for (const index of pendingIndices) {
        try {
          await request("PUT", `${path}/files/${index}`, files[index][1], (count) => (sentBytes[index] = count));
        } catch (error) {
          if (error.status) throw error; // otherwise the file is unreadable, and gets an error row
        }
      }
    }
    uploads.set(batchId, { totalBytes, sentBytes });
    try {
      await Promise.all([selectBatch(batchId), ...Array.from({ length: UPLOAD_CONCURRENCY }, uploadPendingFiles)]);
      await request("POST", `${path}/start`);
    } catch (error) {
      if (![404, 409].includes(error.status)) throw error; // the batch was deleted or has ended, as its summary says
    } finally {
      uploads.delete(batchId);
    }
    await refreshView();
  }

  async function submitFiles(source, model) {
    const files = await listFiles(source);
    await mount.promise;
    for (const input of root.querySelectorAll("[name=batch-model]")) input.checked ||= input.value === model;
    await runAction(async () => {
      if (!files.length) throw new Error("There are no files in what was dropped.");
      const [name, file] = files[0];
      const isTable = root.dataset.tableSuffixes.split(" ").some((suffix) => name.toLowerCase().endsWith(suffix));
      if (files.length > 1 || !isTable || !view.row_count) {
        return startBatch(files, root.querySelector("[name=batch-model]:checked").value);
      }
      await request("PUT", `/batches/${view.batch_id}/labels?name=${encodeURIComponent(name)}`, file);
      await refreshView();
    });
  }

  async function downloadFile(kind) {
    const { name, content } = await request("GET", `/batches/${view.batch_id}/downloads/${kind}`);
    const href = URL.createObjectURL(new Blob([content]));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), REQUEST_TIMEOUT_MS);
  }

  // By the `data-action` of the clicked element. Each gets its `data-value` and the element.
  const ACTIONS = {
    open: selectBatch,
    choose: (inputName) => getElement(inputName).click(),
    download: downloadFile,
    filter: (tag) => updateQuery({ tag: query.tag === tag ? "" : tag }),
    sort: (sort) => updateQuery({ sort, descending: sort === query.sort ? !query.descending : isNumericSort(sort) }),
    page: (page) => updateQuery({ page: Number(page) }),
    select: (_, row) => selectRow(row),
    move: (offset) => moveSelection(Number(offset)),
    close: closeDetail,
    stop: () => request("POST", `/batches/${view.batch_id}/stop`).then(refreshView),
    async delete() {
      if (!confirm("Delete this batch's results from the server?")) return;
      await request("DELETE", `/batches/${view.batch_id}`);
      await selectBatch("");
    },
  };
  const isNumericSort = (sort) => !["", "file", "prediction"].includes(sort);

  function addListeners() {
    root.addEventListener("click", ({ target }) => {
      const element = target.closest("[data-action]");
      if (element) runAction(() => ACTIONS[element.dataset.action](element.dataset.value, element));
    });
    root.addEventListener("pointerdown", () => {
      const { promise, resolve } = Promise.withResolvers();
      addEventListener("pointerup", () => setTimeout(resolve), { once: true });
      pointerRelease = Promise.race([promise, sleep(POLL_INTERVAL_MS)]); // a menu or a drag ends without pointerup
    });
    root.addEventListener("keydown", (event) => {
      const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.key === "Escape" && isOverlayLayout()) closeDetail();
      if (!event.target.matches("tr") || !(offset || event.key === "Enter")) return;
      event.preventDefault();
      runAction(() => (offset ? moveSelection(offset) : selectRow(event.target)));
    });
    root.addEventListener("change", ({ target }) => {
      if (target.id === "batch-sort") runAction(() => ACTIONS.sort(target.value));
      if (target.type !== "file" || !target.files.length) return;
      submitFiles([...target.files]);
      target.value = ""; // so that the same file can be chosen again
    });
    getElement("search").addEventListener("input", ({ target }) => {
      clearTimeout(searchTimer);
      searchTimer = setTimeout(runAction, SEARCH_DELAY_MS, () => updateQuery({ search: target.value }));
    });
  }

  // The whole page accepts a drop. app.js has handled one on another tab, which may have opened this tab.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (event.defaultPrevented || !root?.checkVisibility() || !event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      root.querySelector(".cxr-dropzone").classList.toggle("cxr-dragging", type === "dragover");
      if (type === "drop") submitFiles(event.dataTransfer);
    });
  }

  customElements.define(
    "cxr-batch",
    class extends HTMLElement {
      connectedCallback() {
        root = this;
        renderedHtml.clear();
        [evaluationId, selectedRow] = ["", null];
        addListeners();
        new IntersectionObserver(([entry]) => entry.isIntersecting && refreshView().catch(showError)).observe(root);
        mount.resolve();
      }
    },
  );

  // A narrow page lists some tabs in a menu, whose buttons have no role.
  const openTab = () =>
    [...document.querySelectorAll("[role=tab], .overflow-dropdown button")]
      .find((button) => button.textContent.trim() === "Batch")
      ?.click();

  // Another tab hands over `files`: a FileList, an array or a drop event's DataTransfer.
  addEventListener("cxr-batch", ({ detail: { files, model } }) => {
    submitFiles(files, model);
    openTab();
  });
  addEventListener("beforeunload", (event) => uploads.size && event.preventDefault());
  addEventListener("pagehide", () => {
    session.cxrBatchWasOpen = root?.checkVisibility() ? "true" : "";
    for (const batchId of uploads.keys()) {
      const options = { method: "POST", headers: { "X-Batch-Token": token }, keepalive: true };
      fetch(`${window.gradio_config.root}/batch_api/batches/${batchId}/stop`, options);
    }
  });
  if (session.cxrBatchWasOpen) {
    const timer = setInterval(() => (root?.checkVisibility() ? clearInterval(timer) : openTab()), SEARCH_DELAY_MS);
  }
})();
