import react from "@vitejs/plugin-react";
import { defineConfig } from "vite";

export default defineConfig({
  // Relative addresses let the page work under a proxy's path prefix.
  base: "./",
  plugins: [react()],
  build: { outDir: "tfdbg_broker/ui/static", emptyOutDir: true, chunkSizeWarningLimit: 800 },
  worker: { format: "es" },
});
