// Small values that the browser keeps. Where it refuses to, they last as long as the page.

const PREFIX = "idem.1."; // with the version of the format

function area(name) {
  const unsaved = new Map();
  return {
    get(key) {
      try {
        return unsaved.has(key) ? unsaved.get(key) : JSON.parse(window[name].getItem(PREFIX + key));
      } catch {
        return null;
      }
    },
    set(key, value) {
      try {
        window[name].setItem(PREFIX + key, JSON.stringify(value));
      } catch {
        unsaved.set(key, value);
      }
    },
  };
}

export const onDevice = area("localStorage");
export const inTab = area("sessionStorage");
