// The list of conversations: beside the page if there is room, and else over it.

import { byId, html, iconButton } from "../dom.js";
import { onDevice } from "../preferences.js";

const isWide = matchMedia("(min-width: 56rem)");

export function openSidebar({ remove }) {
  const [sidebar, toggle, filter, list] = ["sidebar", "toggle-sidebar", "filter", "chats"].map(byId);

  function layOut() {
    sidebar.close();
    sidebar.open = isWide.matches && !onDevice.get("hidesSidebar");
    toggle.ariaExpanded = sidebar.open;
  }

  function applyFilter() {
    const wanted = filter.value.trim().toLowerCase();
    for (const item of list.children) item.hidden = !item.textContent.toLowerCase().includes(wanted);
  }

  toggle.addEventListener("click", () => {
    if (isWide.matches) onDevice.set("hidesSidebar", sidebar.open);
    layOut();
    if (!isWide.matches) sidebar.showModal();
  });
  // A click on the backdrop has the dialog itself as its target.
  sidebar.addEventListener("click", ({ target }) => {
    if (!isWide.matches && (target === sidebar || target.closest("a, button"))) sidebar.close();
  });
  filter.addEventListener("input", applyFilter);
  isWide.addEventListener("change", layOut);
  layOut();

  let shown = "";
  return {
    show(conversations, currentId) {
      // The list is read again when the window gains the focus, and the click that did so must find its link.
      const key = JSON.stringify([conversations.map(({ id, title }) => [id, title]), currentId]);
      if (key === shown) return;
      shown = key;
      const renderItem = ({ id, title }) =>
        html(
          "li",
          {},
          html(
            "a",
            { href: `#${id}`, title, dir: "auto", "aria-current": id === currentId && "page" },
            title,
          ),
          iconButton("delete", `Delete ${title}`, () => remove(id)),
        );
      list.replaceChildren(...conversations.map(renderItem));
      applyFilter();
    },
  };
}
