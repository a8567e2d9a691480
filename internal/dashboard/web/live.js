// Polls the open page and patches only the DOM nodes that differ, which preserves focus, scroll position and typed text.
"use strict";

const pollIntervalMs = 3000;
const liveButton = /** @type {HTMLButtonElement} */ (document.getElementById("live"));
const staleWarning = /** @type {HTMLElement} */ (document.getElementById("stale"));
const mainElement = /** @type {HTMLElement} */ (document.querySelector("main"));
let isPaused = false;

/** Makes currentNode equal to newNode, matching children by index. @param {Node} currentNode @param {Node} newNode */
function patchNode(currentNode, newNode) {
  if (currentNode.nodeName !== newNode.nodeName) {
    currentNode.parentNode?.replaceChild(newNode, currentNode);
  } else if (currentNode instanceof Element && newNode instanceof Element) {
    for (const name of new Set([...currentNode.getAttributeNames(), ...newNode.getAttributeNames()])) {
      const value = newNode.getAttribute(name);
      if (name === "open" || value === currentNode.getAttribute(name)) continue; // the user controls "open" on <details>
      if (value === null) currentNode.removeAttribute(name);
      else currentNode.setAttribute(name, value);
    }
    const currentChildren = [...currentNode.childNodes], newChildren = [...newNode.childNodes];
    newChildren.forEach((child, i) => (i < currentChildren.length ? patchNode(currentChildren[i], child) : currentNode.append(child)));
    currentChildren.slice(newChildren.length).forEach((child) => child.remove());
  } else if (currentNode.nodeValue !== newNode.nodeValue) {
    currentNode.nodeValue = newNode.nodeValue;
  }
}

/** Patches <main>, and restores focus to the link with the same href if rows moved. @param {Element} newMain */
function renderMain(newMain) {
  const focusedElement = document.activeElement, focusedHref = focusedElement?.getAttribute("href");
  patchNode(mainElement, newMain);
  if (focusedHref && (!focusedElement?.isConnected || focusedElement.getAttribute("href") !== focusedHref)) {
    [...mainElement.querySelectorAll("a")].find((link) => link.getAttribute("href") === focusedHref)?.focus({ preventScroll: true });
  }
}

/** @param {string} staleReason the reason that the page is out of date, or "" */
function renderStatus(staleReason) {
  const text = staleReason && `${staleReason}. This page is out of date, and keeps retrying.`;
  if (staleWarning.textContent !== text) staleWarning.textContent = text;
  staleWarning.hidden = !staleReason;
  liveButton.textContent = liveButton.dataset.state = isPaused ? "Paused" : staleReason ? "Stale" : mainElement.querySelector("#problem") ? "Waiting" : "Live";
}

/** @returns {Promise<string>} the reason that the page is out of date, or "" */
async function refreshPage() {
  // fetch rejects a URL with credentials, which location.href may have.
  const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(20000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html"), newMain = page.querySelector("main");
  if (!newMain) return `The dashboard responds with status ${response.status}`;
  // During an outage, keep the last data instead of replacing it with the error page.
  if (response.status >= 500 && !mainElement.querySelector("#problem")) return page.querySelector("h1")?.textContent ?? "";
  if (!isPaused) renderMain(newMain);
  return "";
}

async function pollPage() {
  const startMs = performance.now();
  if (!isPaused && !document.hidden && !getSelection()?.toString()) {
    renderStatus(await refreshPage().catch(() => "The dashboard does not respond"));
  }
  // Waits 5 times the request's duration, clamped to 1 to 5 poll intervals, so that a slow page polls less often.
  setTimeout(pollPage, Math.min(Math.max(pollIntervalMs, 5 * (performance.now() - startMs)), 5 * pollIntervalMs));
}

liveButton.hidden = false;
renderStatus("");
liveButton.addEventListener("click", () => {
  isPaused = !isPaused;
  renderStatus("");
});
setTimeout(pollPage, pollIntervalMs);
