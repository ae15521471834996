// Small helpers for building the page. Strings only ever become text nodes.

export const $ = (selector, within = document) => within.querySelector(selector);

/** An element with these properties and children. Empty children are left out. */
export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

export const button = (label, onclick, className = "quiet") =>
  el("button", { type: "button", className, onclick }, label);

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

let toastTimer;

export function toast(text) {
  $("#toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("#toast").replaceChildren(), 3000);
}

/** Copy text, and say so on the button that asked. */
export async function copy(text, source) {
  try {
    await navigator.clipboard.writeText(text);
    source.textContent = "Copied";
    setTimeout(() => (source.textContent = "Copy"), 1500);
  } catch {
    toast("The browser does not allow copying here. Select the text instead.");
  }
}

/** Open a dialog. It stays open, with what was typed, if `submit` fails. True if it succeeded. */
export function openDialog(dialog, submit = () => {}) {
  const form = $("form", dialog);
  const error = $(".error", dialog) ?? el("p");
  let submitting = false;
  error.hidden = true;
  dialog.returnValue = "";
  if (form.elements.cancel) form.elements.cancel.onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (submitting) return;
    submitting = true;
    try {
      await submit(form.elements);
      dialog.close("done");
    } catch (failure) {
      Object.assign(error, { textContent: failure.message, hidden: false });
    }
    submitting = false;
  };
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "done")));
}

/** JSON in the browser's storage, which can be full or switched off: the page works without it. */
export function stored(area, name) {
  return {
    get() {
      try {
        return JSON.parse(window[area].getItem(`untuned.1.${name}`));
      } catch {
        return null;
      }
    },
    set(value) {
      try {
        window[area].setItem(`untuned.1.${name}`, JSON.stringify(value));
      } catch {
        // It lasts until the page is reloaded.
      }
    },
  };
}
