// Numbers as the page shows them.

export const count = (number) => Math.round(number).toLocaleString("en-US");
export const tokens = (number) => `${count(number)} ${number === 1 ? "token" : "tokens"}`;
export const rate = (number) => (number > 0 && number < 100 ? number.toFixed(1) : count(number));
export const seconds = (number) => `${number.toFixed(number < 1 ? 2 : 1)} s`;

export function percent(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${(100 * share).toFixed(1)}%`;
}
