// @ts-check
import js from "@eslint/js";
import globals from "globals";

// These scripts are older than the checks, and are neither linted nor type-checked. The list never grows.
const OLDER = "controls cursors dom editor gradio lessons main navigation panels plots rows storage store tokens uploads";

/** @type {import("eslint").Rule.RuleModule} */
const typeChecked = {
  create: (context) => ({
    Program(node) {
      if (!context.sourceCode.text.startsWith("// @ts-check\n")) {
        context.report({ node, message: "Begin the file with `// @ts-check`, so that its types are checked." });
      }
    },
  }),
};

export default [
  { ignores: [".venv/", "build/", "assets/vendor/", ...OLDER.split(" ").map((name) => `assets/scripts/${name}.js`)] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    plugins: { local: { rules: { "type-checked": typeChecked } } },
    rules: { "local/type-checked": "error" },
  },
];
