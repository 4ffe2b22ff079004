// The messages on show. The page follows a growing reply until the reader scrolls up.

import { childrenOf, pathTo } from "../conversation.js";
import { byId, setChildren } from "../dom.js";
import { replyView, userView } from "./messages.js";

const SLACK_PIXELS = 24; // that still count as the end

export function openThread(actions) {
  const scroller = byId("scroller");
  const views = new WeakMap();
  let isFollowing = true;
  let lastTop = 0;

  // Also before each change, since the event for a scroll may come after the next token.
  function noteScroll() {
    const pixelsBelow = scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;
    if (scroller.scrollTop < lastTop && pixelsBelow > 1) isFollowing = false;
    if (scroller.scrollTop > lastTop && pixelsBelow < SLACK_PIXELS) isFollowing = true;
    lastTop = scroller.scrollTop;
  }

  function keepUp() {
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  function updateView(conversation, message, run) {
    if (!views.has(message))
      views.set(message, (message.role === "user" ? userView : replyView)(message, actions));
    views.get(message).update({ siblings: childrenOf(conversation, message.parent), run });
    return views.get(message).element;
  }

  scroller.addEventListener("scroll", noteScroll);
  new ResizeObserver(keepUp).observe(scroller);
  return {
    show(conversation, run) {
      noteScroll();
      const path = pathTo(conversation, conversation.leaf);
      byId("welcome").hidden = path.length > 0;
      setChildren(
        byId("thread"),
        path.map((message) => updateView(conversation, message, run)),
      );
      keepUp();
    },
    showProgress(conversation, run) {
      noteScroll();
      updateView(conversation, run.message, run);
      keepUp();
    },
    setFollowing(value) {
      isFollowing = value;
      keepUp();
    },
  };
}
